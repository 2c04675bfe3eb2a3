"""The backend that writes vector code for a processor, and the program that calls it."""
