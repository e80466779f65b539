"""What the tests see of a worker's images."""


class ImageWindows:
    def newest_features(self):
        *_, newest = self.model_runner.encoder_cache.encoder_outputs.values()
        return newest.cpu().float().tolist()

    def cached_image_tokens(self):
        return sum(map(len, self.model_runner.encoder_cache.encoder_outputs.values()))

    def watch_pixels(self):
        """Note how many images' pixels the worker still holds after each decode step."""
        runner, self.held = self.model_runner, []
        start = runner._start_decode_step

        def watched(*args):
            start(*args)
            requests = runner.encoder_cache.mm_features.values()
            self.held.append(sum(image.data is not None for each in requests for image in each))

        runner._start_decode_step = watched

    def watched_pixels(self):
        del self.model_runner._start_decode_step
        return self.held
