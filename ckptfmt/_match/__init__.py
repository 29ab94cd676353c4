"""Working out the rules that turn a source's weights into a target's."""
