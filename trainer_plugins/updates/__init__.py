"""What an optimizer does to a bucket, on the host and on the device."""
