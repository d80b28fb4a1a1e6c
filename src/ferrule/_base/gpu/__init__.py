"""Memory on a GPU, which only its own library reads and writes. Imported once some is met."""
