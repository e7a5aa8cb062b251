"""One file or folder for each kernel that the dispatcher can choose."""
