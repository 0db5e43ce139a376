"""The part of one observer that judges the whole job."""
