package dedup

import "time"

// Settings are what a [Guard] runs with: its defaults, overridden by its options and then by its URL.
// The option of the same name, such as [WithLease], says what each one means.
type Settings struct {
	Namespace string
	LockTTL   time.Duration
	TokenTTL  time.Duration
	Retention time.Duration // of results; states have 90 days unless it was set
	Lease     time.Duration
	MaxRun    time.Duration
	Timeout   time.Duration
}

// Settings returns a copy of the Guard's settings.
func (g *Guard) Settings() Settings { return g.config.Settings }
