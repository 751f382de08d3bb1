"""The node process: assembles the agent, store, adapters and application socket on an asyncio loop."""
