"""How the LLM is asked, what that costs, and when a run ends."""
