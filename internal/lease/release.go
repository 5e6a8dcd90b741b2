package lease

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/pause"
)

// Release ends the lease and frees its key. If ctx ends first, or the store is unavailable for a
// whole timeout, Release says so and goes on trying in the background (invariant 7).
func (l *Lease) Release(ctx context.Context) error {
	// The work must be cancelled before a successor can win. The first pass keeps a keeper from taking the
	// end of its holds for a loss. The second stops a keeper that has started in between.
	l.stopKeepers()
	for _, h := range l.holds {
		h.end()
	}
	l.stopKeepers()

	var err error
	for _, h := range slices.Backward(l.holds) {
		err = cmp.Or(err, h.release(ctx))
	}
	return err
}

// ReleaseLater is [Lease.Release] for a caller to whom it does not matter when the key falls free. It cancels
// the work, and leaves the store's part to the background. Close waits for that as it does for a call.
func (l *Lease) ReleaseLater(ctx context.Context) {
	l.stopKeepers()
	l.client.life.continueInBackground(ctx, func(ctx context.Context) {
		_ = l.Release(ctx) // If this fails for good, the claim still expires.
	})
}

func (l *Lease) stopKeepers() {
	for _, k := range l.currentKeepers() {
		k.Stop()
	}
}

// release is for a hold whose work has been cancelled, or has never begun.
func (h *hold) release(ctx context.Context) error {
	defer h.lease.client.watches.pollNow(h.lease.key)
	h.end()
	err := h.deleteClaim(ctx)
	if err != nil && !stopsRetries(err) {
		h.releaseInBackground(ctx, err)
	} else {
		h.deleteLateClaimsInBackground(ctx)
	}
	return err
}

// releaseInBackground frees the key of a call that has failed with cause. If a Create is
// still on its way, the release waits for its outcome (invariant 8).
func (h *hold) releaseInBackground(ctx context.Context, cause error) {
	start := time.Now()
	backlog := &h.store.backlog
	backlog.add(cause)
	h.lease.client.life.continueInBackground(ctx, func(ctx context.Context) {
		if h.unanswered != nil {
			select {
			case err := <-h.unanswered:
				h.noteCreateError(err)
			case <-ctx.Done():
			}
		}
		for {
			err := h.deleteClaim(ctx)
			if err == nil || stopsRetries(err) || time.Since(start) >= maxBacklogAge || h.hasProbablyExpired() {
				break
			}
			if !pause.Sleep(ctx, maxPause) {
				break
			}
			backlog.noteCause(err)
		}
		backlog.done()
		h.deleteLateClaims(ctx)
	})
}

// inDoubtTimeouts is for how many timeouts a Create in doubt is expected to be able to arrive, as when a frozen server wakes.
const inDoubtTimeouts = 6

// hasProbablyExpired reports whether expiry has done the work of a release by now.
func (h *hold) hasProbablyExpired() bool {
	expiry := h.lastHorizon()
	if h.isCreateInDoubt {
		expiry += inDoubtTimeouts * h.lease.client.config.Timeout // Its TTL starts only when it arrives.
	}
	return time.Since(h.start) > expiry
}

func (h *hold) deleteLateClaimsInBackground(ctx context.Context) {
	if h.isCreateInDoubt {
		h.lease.client.life.continueInBackground(ctx, h.deleteLateClaims)
	}
}

// deleteLateClaims deletes the claim now and then for one timeout, in case a Create in doubt has arrived since the
// last time. A Create that arrives later still blocks the key for its TTL, with no holder.
func (h *hold) deleteLateClaims(ctx context.Context) {
	client := h.lease.client
	until := time.Now().Add(client.config.Timeout)
	for h.isCreateInDoubt && time.Now().Before(until) {
		select {
		case <-time.After(h.store.resendAfter()):
			_ = h.deleteClaim(ctx) // If this fails, the claim still expires.
		case <-client.life.closing:
			return
		}
	}
}

// deleteClaim removes this lease's claim, and nobody else's.
func (h *hold) deleteClaim(ctx context.Context) error {
	return h.store.Retry(ctx, func(a Attempt) error {
		for {
			reply := a.Begun().Do(h.deleteOp())
			if reply.Err != nil {
				return reply.Err
			}
			// If a claim of ours still stands, a renewal has changed it, and the next Delete names the new one.
			if remains := h.adopt(reply.Current); !remains {
				return nil
			}
		}
	})
}

func (h *hold) deleteOp() dispatch.Op {
	return dispatch.Op{Kind: dispatch.Delete, Key: h.lease.key, Old: h.standing()}
}
