package attempt

import "errors"

// ErrNotSent comes beside the cause of a call that never left this process.
var ErrNotSent = errors.New("not sent")

// A Pending is the error of a call that was on its way when its caller left, and goes on.
type Pending struct {
	Cause   error        // the error of the caller's context
	Outcome <-chan error // gets the call's own error or nil, by its cutoff
	Cancel  func()       // if not nil, frees what the call holds when nobody awaits it
}

func (p *Pending) Error() string { return p.Cause.Error() }
func (p *Pending) Unwrap() error { return p.Cause }

// Tracking is embedded in a store that leaves no write in doubt when its caller
// leaves: it makes none, or returns a [Pending].
type Tracking struct{ store any }

// Track names the store, so that a type which embeds it and changes its methods does not count.
func Track(store any) Tracking { return Tracking{store} }

func (t Tracking) tracker() any { return t.store }

// IsTracking reports whether store has a [Tracking] that names it.
func IsTracking(store any) bool {
	t, ok := store.(interface{ tracker() any })
	return ok && t.tracker() == store
}
