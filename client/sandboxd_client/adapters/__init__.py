"""One module for each agent library. Each needs the extra of its name, as in `sandboxd[openai-agents]`."""
