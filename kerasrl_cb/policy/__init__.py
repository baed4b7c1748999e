"""`Policy` and `MultiAgentPolicy`: settings, mixins, saving and export."""
