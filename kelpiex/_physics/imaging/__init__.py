"""All pairs of pixels at once: their accidentals, common light, cross-talk and ridges."""
