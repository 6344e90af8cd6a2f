"""What a researcher rarely edits. The loop itself is in train.py."""
