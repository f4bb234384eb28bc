"""What each command does. A module named `steps` works on objects; the others read and write files."""
