package deduphttp

import (
	"context"
	"slices"
	"sync"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/middleware/internal/outcome"
)

// A check asks the store what a mode would have done with one request. It runs in the background, so it lags behind its request.
//
// To give the answers that the mode would, the checks for one key take turns. Each has one turn to claim the key, which it joins when
// the body has arrived, and one to record or free the key, which it joins when the handler has returned. The store then sees
// these calls in the order in which the mode would have made them, however late.
type check struct {
	*route
	claiming, settling *turn

	ended  chan struct{} // closed once the next two are set
	report Report
	end    handlerEnd

	wouldRun  bool
	storedKey string
}

// A handlerEnd is what a mode would have made of its handler's run.
type handlerEnd struct {
	verdict       outcome.Verdict
	status        int
	canBeReplayed bool
}

// silently is the context of a check's calls. They enforce nothing, so the observers must not count them.
var silently = (&call.Origin{IsSilent: true}).Under(context.Background())

func newCheck(rt *route, order string) *check {
	c := &check{route: rt, claiming: newTurn(order), settling: newTurn(order), ended: make(chan struct{})}
	rt.reporter.turns.join(c.claiming)
	return c
}

// finish is called on the request's goroutine, before its client can know that the handler has returned.
func (c *check) finish(report Report, end handlerEnd) {
	c.report = report
	c.end = end
	c.reporter.turns.join(c.settling)
	close(c.ended)
}

// run returns once the store has answered and the handler has returned. Its error is the refusal.
func (c *check) run(awaitDigest func() error, ask func(context.Context, *check) error) (Report, error) {
	err := awaitDigest()
	if err == nil {
		<-c.claiming.ready
		err = ask(silently, c)
	}
	c.giveUpTurns()

	<-c.ended
	report := c.report
	report.StoredKey = c.storedKey
	report.Would = wouldReplay
	if c.wouldRun {
		report.Would = wouldRun
	}
	return report, err
}

// useKey is given the key that the mode would claim, and returns the one for the check to claim.
func (c *check) useKey(kind call.Kind, key string) string {
	key = reportKey(key)
	c.storedKey = call.StoredKey(c.guard.Settings().Namespace, kind, key)
	return key
}

// holdUntilEnd stands in for the handler of a check that has won its key. If ctx ends first, its verdict frees the key.
func (c *check) holdUntilEnd(ctx context.Context) handlerEnd {
	c.wouldRun = true
	c.reporter.turns.leave(c.claiming)
	for _, event := range []chan struct{}{c.ended, c.settling.ready} {
		select {
		case <-event:
		case <-ctx.Done():
			return handlerEnd{verdict: outcome.Free}
		}
	}
	return c.end
}

// giveUpTurns lets the other checks for this key go on without this one.
func (c *check) giveUpTurns() {
	c.reporter.turns.leave(c.claiming)
	c.reporter.turns.leave(c.settling)
}

// turns has a queue for each key that has open checks.
type turns struct {
	mu     sync.Mutex
	queues map[string][]*turn
}

type turn struct {
	key    string
	ready  chan struct{} // closed when the turn is first in its queue, or is over
	isOver bool
}

func newTurn(key string) *turn { return &turn{key: key, ready: make(chan struct{})} }

// join does nothing for a turn that is over.
func (q *turns) join(t *turn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.isOver {
		return
	}
	if q.queues == nil {
		q.queues = map[string][]*turn{}
	}
	q.queues[t.key] = append(q.queues[t.key], t)
	if len(q.queues[t.key]) == 1 {
		close(t.ready)
	}
}

// leave ends a turn, wherever it is in its queue, and also before it has joined.
func (q *turns) leave(t *turn) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if t.isOver {
		return
	}
	t.isOver = true
	place := slices.Index(q.queues[t.key], t)
	if place != 0 {
		close(t.ready)
	}
	if place < 0 {
		return
	}
	rest := slices.Delete(q.queues[t.key], place, place+1)
	if len(rest) == 0 {
		delete(q.queues, t.key)
		return
	}
	q.queues[t.key] = rest
	if place == 0 {
		close(rest[0].ready)
	}
}
