"""Whether ranks that go on have agreed on what they did together."""
