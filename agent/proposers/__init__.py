"""The proposers that need no model. The one that asks a model is `agent.llm.proposer`."""
