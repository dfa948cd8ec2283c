"""What lets a campaign go on where it stopped, and lose nothing."""
