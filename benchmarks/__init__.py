"""Speed and accuracy against motune's targets. Run `make bench`, with nothing else running."""
