package dispatch

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup/internal/patch"
)

func write(key string, size int) Op { return Op{Kind: Swap, Key: key, Value: make([]byte, size)} }

// begunWithin has the Guard's patience.
func begunWithin(limit time.Duration) Terms {
	terms := within(limit)
	terms.Priority, terms.Due, terms.TryTimeout = Begun, terms.Deadline, limit/3
	return terms
}

func TestBulkWritesFillALinkAndHoldUpNoSmallCall(t *testing.T) {
	shapes := append([]linkShape{{20, 256, 10, 5 * time.Millisecond}, {20, 256, 2, 5 * time.Millisecond}, zooKeeperLike, redisLike}, narrow...)
	for _, size := range []int{100 << 10, 500 << 10} {
		onLinks(t, func(l *link) {
			value := make([]byte, size)
			oneWrite := time.Duration(8*size) * time.Microsecond / time.Duration(l.megabits)
			const writes = 100
			var all sync.WaitGroup
			began := time.Now()
			for i := range writes {
				all.Go(func() {
					if err := l.Do(context.Background(), Op{Kind: Swap, Key: fmt.Sprint(i), Value: value}, begunWithin(2*time.Second)).Err; err != nil {
						l.Errorf("a write of %d bytes: %v", size, err)
					}
				})
			}
			l.calls.Go(func() {
				for !l.over.Load() {
					for _, terms := range []func(time.Duration) Terms{dueIn, within} {
						if took := l.timeOf(terms(time.Second)); took > l.roundTrip+2*queueingAllowed+oneWrite {
							l.Errorf("beside writes of %d bytes, a small call took %v", size, took)
						}
					}
				}
			})
			all.Wait()
			// The budget needs some round trips to grow.
			if took, needed := time.Since(began), writes*oneWrite; took > needed*6/5+8*l.roundTrip {
				l.Errorf("writes of %d bytes took %v, where the link needs %v", size, took, needed)
			}
		}, shapes...)
	}
}

func TestASilentBulkWriteHoldsUpOthersOnlyForAWhile(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.start(w.Context(), write("silent", minBulkBudget), dueIn(0))
		w.start(w.Context(), write("next", minBulkBudget), dueIn(0))
		time.Sleep(bulkStallAfter - time.Millisecond)
		w.wantSent("silent")
		time.Sleep(2 * stallAfter)
		w.wantSent("silent | next")
	})
}

func TestAPatchIsPacedByItsWholeValueOnlyIfTheServerRewritesThat(t *testing.T) {
	body := make([]byte, minBulkBudget)
	from, to := patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body}
	for rewrites, want := range map[bool]string{true: "a", false: "a | b"} {
		withHeldStore(t, func(w *heldStore) {
			w.config.PatchRewrites = rewrites
			w.start(w.Context(), w.Patch("a", from, to), dueIn(0))
			w.start(w.Context(), w.Patch("b", from, to), dueIn(0))
			time.Sleep(bulkStallAfter - time.Millisecond)
			w.wantSent(want)
		})
	}
}

func TestABatchOfPatchesEndsAtTheServersBudget(t *testing.T) {
	body := make([]byte, minBulkBudget/2)
	from, to := patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body}
	withHeldStore(t, func(w *heldStore) {
		w.config.PatchRewrites = true
		w.start(w.Context(), write("first", minBulkBudget), dueIn(0))
		for _, key := range []string{"a", "b", "c"} {
			time.Sleep(time.Millisecond) // so that they are due in this order
			w.start(w.Context(), w.Patch(key, from, to), dueIn(0))
		}
		w.sent()[0].answer()
		w.wantSent("first | a b")
	})
}

func TestOnlyThePatchOfALargeValueIsABulkWrite(t *testing.T) {
	q := &Queue{config: Config{PatchRewrites: true}}
	for size, want := range map[int]bool{largeValue / 2: false, largeValue: true} {
		body := make([]byte, size)
		op := q.Patch("k", patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body})
		if op.IsBulk() != want {
			t.Errorf("the patch of a value of %d bytes counts as %d", size, op.size())
		}
	}
}

// However quickly patches are answered, the link may be narrow.
func TestPatchesRaiseOnlyTheServersBudget(t *testing.T) {
	body := make([]byte, maxBatchBytes) // so that each write is a batch
	from, to := patch.Pieces{[]byte("old"), body}, patch.Pieces{[]byte("new"), body}
	withHeldStore(t, func(w *heldStore) {
		const patches = 20
		w.config.MaxInFlight, w.config.PatchRewrites = 100, true
		for i := range patches {
			w.start(w.Context(), w.Patch(fmt.Sprint(i), from, to), dueIn(0))
		}
		most := 0
		for answered := range patches {
			most = max(most, (len(w.sent())-answered)*len(body))
			w.sent()[answered].answer()
		}
		if most != maxBulkBudget {
			w.Errorf("patches of up to %d bytes were in flight, want %d", most, maxBulkBudget)
		}
		w.sent()
		w.start(w.Context(), write("result", minBulkBudget), dueIn(0))
		w.start(w.Context(), write("next", minBulkBudget), dueIn(0))
		if results := len(w.sent()) - patches; results != 1 {
			w.Errorf("%d large results were sent at once", results)
		}
	})
}

func TestAPatchCountsTheBytesThatItInserts(t *testing.T) {
	op := new(Queue).Patch("k", patch.Pieces{[]byte("old")}, patch.Pieces{[]byte("new"), make([]byte, bulkSize)})
	if !op.IsBulk() {
		t.Errorf("the patch counts as %d bytes", op.size())
	}
}

func TestOnlyRenewalsPassALongQueueOfBulkWrites(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		for range 1 + maxBulkWaiting {
			w.start(w.Context(), write("result", minBulkBudget), dueIn(0))
		}
		w.startAll("claim")
		w.start(w.Context(), create("renewal"), dueIn(time.Hour))
		w.wantSent("result | renewal")
		w.sent()[1].answer()
		w.sent()
		w.sent()[0].answer()
		if sent := w.sent(); len(sent) < 4 || w.only.newCalls.len() > 0 {
			w.Errorf("the claim still waits after %d batches", len(sent))
		}
	})
}

func TestCallsThatBelongTogetherShareABatchWhateverTheirSizes(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		go w.DoAll(w.Context(), []Op{write("a", 1), write("b", minBulkBudget), write("c", bulkSize), write("d", 1)}, dueIn(0))
		synctest.Wait()
		w.wantSent("a b c d")
	})
}

func TestARenewalThatWasHeldUpMayFinishBeforeTheNextLargeWrite(t *testing.T) {
	for _, isAnswered := range []bool{true, false} {
		withHeldStore(t, func(w *heldStore) {
			w.start(w.Context(), write("first", minBulkBudget), dueIn(0))
			w.start(w.Context(), write("next", minBulkBudget), dueIn(0))
			w.start(w.Context(), create("renewal"), dueIn(0))
			time.Sleep(4 * queueingAllowed)
			w.sent()[0].answer()
			w.wantSent("first | renewal")
			if isAnswered {
				w.sent()[1].answer()
			} else {
				time.Sleep(queueingAllowed + time.Millisecond)
			}
			w.wantSent("first | renewal | next")
		})
	}
}

// A record that misses is sent again on the same terms. If that renewed its time, one that always missed would never end.
func TestABulkWriteIsPostponedOnlyByItsWaitInTheQueue(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		terms := begunWithin(time.Minute)
		w.start(w.Context(), write("k", bulkSize), terms)
		time.Sleep(time.Second)
		w.sent()[0].answer()
		w.sent()
		again := w.start(w.Context(), write("k", bulkSize), terms)
		w.sent()[1].answer()
		if reply := w.want(again, nil, wasSent); reply.Postponed != 0 {
			w.Errorf("a write that left at once was postponed by %v", reply.Postponed)
		}
	})
}

func TestASmallerWritePassesOnlyThoseThatHaveNotWaitedLong(t *testing.T) {
	for waited, want := range map[time.Duration]string{time.Second / 2: "small", 3 * time.Second / 2: "large"} {
		withHeldStore(t, func(w *heldStore) {
			w.start(w.Context(), write("first", minBulkBudget), dueIn(0))
			w.start(w.Context(), write("large", 64<<10), dueIn(0)) // it can be passed for a second
			time.Sleep(waited)
			w.start(w.Context(), write("small", bulkSize), dueIn(0))
			w.sent()[0].answer()
			if got := w.sent()[1].keys[0]; got != want {
				w.Errorf("after a wait of %v, %s went first", waited, got)
			}
		})
	}
}

func TestTheBudgetOfAFastLinkGrowsOnlyToItsLimit(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		const writes, size = 40, maxBatchBytes // so that each write is a batch
		w.config.MaxInFlight = 100
		for i := range writes {
			w.start(w.Context(), write(fmt.Sprint(i), size), dueIn(0))
		}
		most := 0
		for answered := range writes {
			most = max(most, (len(w.sent())-answered)*size)
			w.sent()[answered].answer()
		}
		if most != maxBulkBudget {
			w.Errorf("up to %d bytes were in flight, want %d", most, maxBulkBudget)
		}
	})
}
