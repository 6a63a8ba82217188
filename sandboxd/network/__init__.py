"""The only ways into and out of a sandbox's network. Each asks `NetworkRules.decide`."""
