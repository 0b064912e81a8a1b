"""Files written by an earlier release; see README.md."""
