"""The cores: what happens between stage and finish, on tiles of one type with no padding in sight."""
