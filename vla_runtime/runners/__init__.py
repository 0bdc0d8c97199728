"""A runner owns one model's requests, and does their work in bounded items that the scheduler picks among."""
