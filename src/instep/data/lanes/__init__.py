"""`Stream`: data that is read in order, as lanes that do not depend on the number of workers."""
