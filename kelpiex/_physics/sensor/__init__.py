"""The sensor's own counts: frames that are no data, rates, afterpulses, blinking and gains."""
