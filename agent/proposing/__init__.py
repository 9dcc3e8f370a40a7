"""What all proposers share: their context, the replies that wait, and the budget."""
