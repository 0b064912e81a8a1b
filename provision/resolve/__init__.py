"""From a stack to exact packages."""
