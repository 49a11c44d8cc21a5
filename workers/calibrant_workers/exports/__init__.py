"""Files written for other tools and for people."""
