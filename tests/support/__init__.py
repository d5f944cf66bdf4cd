"""Models, servers and fakes that tests share."""
