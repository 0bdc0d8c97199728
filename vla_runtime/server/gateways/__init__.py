"""Other projects' protocols, translated into ours. To the server, their robots are like any other."""
