"""What is removed. Each structure gives the one pipeline its levels, its space and its rules."""
