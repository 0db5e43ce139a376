"""Shows what a rank is doing, in any process with torch. It knows no launcher, call or step."""
