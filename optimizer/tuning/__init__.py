"""What passes share when they try models out: searches, and the device to run them on."""
