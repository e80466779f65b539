"""What the tests see of a worker's images."""


class ImageWindows:
    def newest_features(self):
        *_, newest = self.model_runner.encoder_cache.encoder_outputs.values()
        return newest.cpu().float().tolist()

    def cached_image_tokens(self):
        return sum(map(len, self.model_runner.encoder_cache.encoder_outputs.values()))

    def watch_pixels(self):
        """Note how many images' pixels the worker still holds after each decode step."""
        self.held = []

        def note(step, rows):
            if not step.holds_prefill:
                requests = self.model_runner.encoder_cache.mm_features.values()
                self.held.append(sum(image.data is not None for each in requests for image in each))

        self.watch_steps(note)

    def watched_pixels(self):
        self.stop_watching()
        return self.held
