"""The backward pass where a thread block holds all of a head's keys, so that dQ is stored as it is made."""
