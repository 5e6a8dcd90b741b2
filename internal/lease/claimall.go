package lease

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dedup/dedup/internal/dispatch"
)

// A Claim is what came of one key of [Client.ClaimAll]. Just one of its fields is set.
type Claim struct {
	Lease *Lease
	Other []byte // the record that is in the way
	Err   error
}

// A bid is a lease that is not won yet.
type bid struct {
	*Claim
	lease      *Lease
	unanswered <-chan error
}

func (b *bid) fail(ctx context.Context, err error) {
	*b.Claim = Claim{Err: err}
	b.lease.abandon(ctx, err, b.unanswered)
}

// ClaimAll is [Client.Claim] for distinct keys, which it sends together. Each is won or lost by itself.
func (c *Client) ClaimAll(ctx context.Context, keys []string, terms Terms) []Claim {
	if c.previous != nil {
		return c.claimInBoth(ctx, keys, terms)
	}
	claims, open := make([]Claim, len(keys)), make([]int, len(keys))
	for i := range open {
		open[i] = i
	}
	for a := c.newAttempt(ctx, c.patience()); len(open) > 0; a.terms.Asked = time.Now() {
		leases := make([]*Lease, len(open))
		for n, i := range open {
			leases[n] = c.newLease(keys[i], terms)
		}
		for n, claim := range c.claimAll(a, leases) {
			claims[open[n]] = claim
		}
		// A rival may have had the key of a win that came after its lease. Only another Create tells what stands now.
		open = c.confirmAll(ctx, claims)
		if ctx.Err() != nil || time.Now().After(a.terms.Deadline) {
			break
		}
	}
	return claims
}

// claimAll returns wins that may have aged, and need confirmAll.
func (c *Client) claimAll(a Attempt, leases []*Lease) []Claim {
	claims, bids := make([]Claim, len(leases)), make([]bid, len(leases))
	for i, l := range leases {
		bids[i] = bid{Claim: &claims[i], lease: l}
	}
	err := c.backlog.refusal()
	if err == nil {
		err = a.retry(func(a Attempt) (err error) {
			bids, err = createAll(a, bids)
			return err
		})
	}
	for _, b := range bids {
		b.fail(a.ctx, err)
	}
	return claims
}

// createAll returns the bids that need another try, and the error of one of them.
func createAll(a Attempt, bids []bid) (open []bid, err error) {
	ops := make([]dispatch.Op, len(bids))
	for i, b := range bids {
		ops[i] = b.lease.creation()
	}
	for i, reply := range a.doAll(ops) {
		b := &bids[i]
		switch b.unanswered = b.lease.noteCreation(reply); {
		case reply.Err != nil && isFinal(reply.Err):
			b.fail(a.ctx, Unavailable(reply.Err))
		case reply.Err != nil:
			open, err = append(open, *b), reply.Err
		case b.lease.adopt(reply.Current):
			b.Lease = b.lease
		default:
			b.Other = reply.Current
			b.lease.sweepStraysLater(a.ctx)
		}
	}
	return open, err
}

// confirmAll renews the wins if one has grown old, as while others were retried (invariant 5).
// It gives up those that it cannot renew, and returns the indexes of the ones that had expired.
func (c *Client) confirmAll(ctx context.Context, claims []Claim) (expired []int) {
	if !slices.ContainsFunc(claims, func(c Claim) bool { return c.Lease != nil && c.Lease.left() < leastUseful(c.Lease.terms.TTL) }) {
		return nil
	}
	var wins []bid
	var indexes []int
	var leases []*Lease
	for i, claim := range claims {
		if claim.Lease != nil {
			wins, leases = append(wins, bid{Claim: &claims[i], lease: claim.Lease}), append(leases, claim.Lease)
			indexes = append(indexes, i)
		}
	}
	ttl := leases[0].terms.TTL
	for i, err := range renewAll(c.newAttempt(ctx, c.patienceFor(ttl)), leases, ttl) {
		switch {
		case err == nil:
		case ctx.Err() != nil:
			wins[i].fail(ctx, ctx.Err())
		case errors.Is(err, ErrLost):
			wins[i].fail(ctx, Unavailable(errTooSlow))
			expired = append(expired, indexes[i])
		default:
			wins[i].fail(ctx, Unavailable(err))
		}
	}
	return expired
}
