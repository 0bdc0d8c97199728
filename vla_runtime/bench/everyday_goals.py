"""Forty goals for the conveyor, four for each of its tasks. They are model-written and model-labelled.

None has a word of the conveyor's own for a colour, a bin, a side or a block. The planner's prompt was developed on
other goals, with other words for the colours. English has few other words for the sides, so those are shared.
"""

GOALS = {
    "put the red block in the left bin": (
        "Send whichever one looks like a ripe tomato over to the west.",
        "I need the crimson piece on the port side.",
        "The strawberry-coloured thing belongs in the western container.",
        "Could the one that matches a stop sign go west, please?",
    ),
    "put the red block in the right bin": (
        "The cherry-coloured piece is wanted on the east side.",
        "Get the scarlet one over to starboard.",
        "Anything the colour of a ladybird should end up in the eastern tray.",
        "Ship the one like a poppy off to the east.",
    ),
    "put the green block in the left bin": (
        "Whatever is the colour of grass goes to the west.",
        "Stow the emerald piece on the port side.",
        "The broccoli-coloured one should land in the western tub.",
        "Give the one like a fresh leaf to the southpaw's side.",
    ),
    "put the green block in the right bin": (
        "The one that looks like a pea is due in the eastern container.",
        "Swing the moss-coloured piece to starboard.",
        "I'd like the jade thing over on the east side.",
        "Find the item that matches a shamrock, and send it east.",
    ),
    "put the blue block in the left bin": (
        "The piece the colour of a clear sky belongs to the west.",
        "Bring the cobalt one round to the port side.",
        "Toss the denim-coloured thing into the western tray.",
        "The one like the ocean goes on the side where a line of English begins.",
    ),
    "put the blue block in the right bin": (
        "Whichever matches a pair of jeans should go east.",
        "The sea-coloured item is for the starboard side.",
        "Deliver the one like a cornflower to the eastern tub.",
        "Set the ultramarine piece down on the side where most people hold a pen.",
    ),
    "put the yellow block in the left bin": (
        "The banana-coloured one goes to the west side.",
        "Carry the piece like a lemon to port.",
        "Get the thing that matches a sunflower into the western container.",
        "Anything the colour of butter heads west.",
    ),
    "put the yellow block in the right bin": (
        "I want the one like an egg yolk in the eastern tray.",
        "The golden piece belongs on the starboard side.",
        "Send the one that matches a rubber duck to the east.",
        "The dandelion-coloured item goes in the tub at three o'clock.",
    ),
    "put the purple block in the left bin": (
        "The violet one should finish up on the west side.",
        "Hand the plum-coloured piece over to port.",
        "Whatever looks like an eggplant goes in the western tub.",
        "Shift the thing like lavender to the west.",
    ),
    "put the purple block in the right bin": (
        "The grape-coloured one is going to the east.",
        "Leave the aubergine piece on the starboard side.",
        "The item that matches an orchid belongs in the eastern container.",
        "Let's have the one like a heather moor over on the east side.",
    ),
}

# These ten are asked about at each step and after the last. Each task is given by its colour and its side.
SEQUENCES = {
    "Put the purple block in the right bin.": ("purple right",),
    "The cherry-coloured piece goes west.": ("red left",),
    "Get the emerald one into the left bin, please.": ("green left",),
    "Yellow goes on the right, and purple on the left.": ("yellow right", "purple left"),
    "Put the blue and the red blocks in the right bin.": ("blue right", "red right"),
    "Start with the green block, to the right. Then do the yellow one, to the left.": ("green right", "yellow left"),
    "The lemon-coloured one goes left, and after that the grape-coloured one goes right.": (
        "yellow left",
        "purple right",
    ),
    "Send the crimson piece west, and then the cobalt piece west too.": ("red left", "blue left"),
    "Sort purple, green and blue into the left bin, in that order.": ("purple left", "green left", "blue left"),
    "I need red on the right, then yellow on the right, then green on the left.": (
        "red right",
        "yellow right",
        "green left",
    ),
}
