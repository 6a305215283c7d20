"""The Recording type, the bag writer, and one reader for each format."""
