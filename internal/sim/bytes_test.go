package sim

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dedup/dedup"
)

// largeResult is less than any result of a crowd, and more than any other value.
const largeResult = 16 << 10

// A wire carries the bytes of a link's requests, in order of arrival. Only the scheduler's goroutine uses it.
type wire struct {
	busyUntil time.Duration
	carried   map[string]bool // the set of keys whose large result it has carried
	repeats   int             // of those results, before the faults
}

func newWire() *wire { return &wire{carried: map[string]bool{}} }

// transmit puts r on the wire at the given time, and tells then when its last byte leaves.
func (l link) transmit(r *request, at time.Duration, then func(leaves time.Duration)) {
	if l.bytesPerSecond == 0 {
		then(at)
		return
	}
	l.schedule(at, r.identity, func() {
		bytes := 0
		for _, op := range r.ops {
			bytes += len(op.Key) + len(op.Old) + len(op.Value)
			if len(op.Value) >= largeResult {
				l.checkSentOnce(op.Key)
			}
		}
		l.wire.busyUntil = max(l.wire.busyUntil, at) + time.Duration(bytes)*time.Second/time.Duration(l.bytesPerSecond)
		then(l.wire.busyUntil)
	})
}

// checkSentOnce allows for one result that leaves at the same instant as its own renewal, and misses.
func (l link) checkSentOnce(key string) {
	if l.wire.carried[key] && l.now() < faultsStart {
		l.wire.repeats++
		if l.wire.repeats > 1 {
			l.fail(sentOnce, "Guard %d has sent %d results to a healthy store again, the last for %q", l.guard, l.wire.repeats, key)
		}
	}
	l.wire.carried[key] = true
}

// doLarge runs work that ends with its crowd's, and whose result is the caller's id after some padding.
func (c *caller) doLarge(crowd crowd) {
	ctx, key := c.patientContext(), fmt.Sprint("large job ", c.id)
	result, err := dedup.Do(ctx, c.api(), key, func(held context.Context) (string, error) {
		c.checkWin(key)
		h := c.beginHold(held, key)
		defer h.end()
		// Work that took no time would race with a renewal that is due at once.
		end := max(crowd.work.end, c.now()+c.shortWhile())
		time.Sleep(c.awakeAt(c.guard, end) - c.now())
		c.finishedWork(key)
		return strings.Repeat(" ", crowd.size) + strconv.FormatUint(c.id, 10), nil
	})
	c.returned(ctx, "Do", err)
	if err != nil {
		return
	}
	c.checkResult(key, dedup.Result[uint64]{Value: c.id, Ran: result.Ran, Replayed: result.Replayed, RecordErr: result.RecordErr})
	if result.RecordErr == nil && c.now() > crowd.work.end+c.timeout {
		c.count(longWaitsForTheLink)
	}
}
