package lease

import "context"

// ReleaseLater is [Lease.Release] for a caller to whom it does not matter when the key falls free. It cancels
// the work, and leaves the store's part to the background. Close waits for that as it does for a call.
func (l *Lease) ReleaseLater(ctx context.Context) {
	l.stopKeepers()
	l.client.life.continueInBackground(ctx, func(ctx context.Context) {
		_ = l.Release(ctx) // If this fails for good, the claim still expires.
	})
}
