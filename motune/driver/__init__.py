"""What joins the front ends, the passes and the report, which do not know of each other."""
