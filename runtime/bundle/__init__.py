"""The bundle format: its manifest, its versions, and the shapes of its graphs."""
