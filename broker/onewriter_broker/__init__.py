"""The broker and the `onewriter` command. Nothing in this package is a public interface."""
