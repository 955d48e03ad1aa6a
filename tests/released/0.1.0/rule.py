from normlab import Placement


class HeavySkip(Placement):
    def sublayer(self, x, f, norm):
        return norm(2 * x + f(x))
