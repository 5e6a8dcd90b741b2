package dispatch

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/dedup/dedup/backend"
)

func TestWhatArrivesMeanwhileSharesTheNextBatch(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		calls := w.startAll("a", "b", "c", "bad", "d")
		w.wantSent("a | b")
		w.sent()[1].answer()
		w.want(calls[1], nil, wasSent)
		w.wantSent("a | b | c bad d")
		w.sent()[2].answer()
		for i, want := range []error{nil, errBad, nil} {
			w.want(calls[2+i], want, wasSent)
		}
	})
}

func TestAFullBatchWaitsForNoOther(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b", "c", "d", "e", "f", "g")
		w.wantSent("a | b | c d e f")
	})
}

func TestADistantServerGetsMoreBatchesAtOnce(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("first")
		time.Sleep(5 * time.Millisecond)
		w.sent()[0].answer()
		w.sent()
		w.startAll("a", "b", "c", "d")
		w.wantSent("first | a | b | c | d")
	})
}

func TestAServerWhoseBatchesCostMuchIsNotTakenToBeDistant(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.config.BatchCost = 6 * time.Millisecond
		w.startAll("first")
		time.Sleep(5 * time.Millisecond)
		w.sent()[0].answer()
		w.sent()
		w.startAll("a", "b", "c", "d")
		w.sent()[1].answer()
		w.wantSent("first | a | b | c d")
	})
}

func TestLargeValuesMakeSmallBatches(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		for _, key := range []string{"c", "d"} {
			w.start(w.Context(), Op{Kind: Create, Key: key, Value: make([]byte, backend.MaxValue)}, within(time.Hour))
		}
		w.sent()[0].answer()
		w.wantSent("a | b | c")
	})
}

func TestBegunCallsGoFirstInTheOrderThatTheyAreDue(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b", "new")
		w.start(w.Context(), create("later"), dueIn(time.Minute))
		w.start(w.Context(), create("sooner"), dueIn(time.Second))
		w.sent()[0].answer()
		w.wantSent("a | b | sooner later new")
	})
}

func TestSilentBatchesHoldUpOthersBrieflyAndLeaveRoomForBegunCalls(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		for _, key := range []string{"a", "b", "c", "d", "e"} {
			w.startAll(key)
			time.Sleep(2 * stallAfter)
		}
		w.wantSent("a | b | c | d")
		w.start(w.Context(), create("renewal"), dueIn(time.Second))
		w.start(w.Context(), create("record"), dueIn(time.Second))
		time.Sleep(2 * stallAfter)
		w.wantSent("a | b | c | d | renewal")
	})
}

func TestACallThatLeavesTheQueueIsNeverSent(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		ctx, cancel := context.WithCancel(w.Context())
		cancelled, late := w.start(ctx, create("c"), within(time.Hour)), w.start(w.Context(), create("d"), within(time.Millisecond))
		cancel()
		time.Sleep(time.Millisecond)
		w.want(cancelled, context.Canceled, notSent)
		w.want(late, ErrTimedOut, notSent)
		// This one leaves between two runs of the timer.
		ctx, cancel = context.WithCancel(w.Context())
		w.start(ctx, create("e"), within(time.Hour))
		cancel()
		w.startAll("f")
		w.sent()[0].answer()
		w.wantSent("a | b | f")
	})
}

func TestACallIsNotSentNearItsCallersDeadline(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		ctx, cancel := context.WithTimeout(w.Context(), 30*time.Millisecond)
		defer cancel()
		claim := w.start(ctx, create("claim"), within(time.Hour))
		w.start(ctx, create("record"), dueIn(0))
		time.Sleep(25 * time.Millisecond)
		w.sent()[0].answer()
		w.want(claim, ErrOverloaded, notSent)
		w.wantSent("a | b | record")
	})
}

func TestACallThatLeavesItsBatchCanBeFollowed(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		ctx, cancel := context.WithCancel(w.Context())
		call := w.start(ctx, create("bad"), within(time.Hour))
		cancel()
		outcome := w.want(call, context.Canceled, wasSent).LateResult
		if outcome == nil || len(outcome) > 0 || w.sent()[0].ctx.Err() != nil {
			w.Fatalf("outcome: %v; the batch's context: %v", outcome, w.sent()[0].ctx.Err())
		}
		w.sent()[0].answer()
		if err := <-outcome; !errors.Is(err, errBad) {
			w.Errorf("outcome = %v", err)
		}
	})
}

// A caller whose answer and cancellation come together may notice either first.
func TestACallThatLeavesAsItIsAnsweredStillCountsAsSent(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		ctx, cancel := context.WithCancel(w.Context())
		c := &call{Op: create("k"), Terms: within(time.Hour), ctx: ctx, cutoff: time.Now().Add(time.Hour), done: make(chan error, 1)}
		if _, err := w.only.submit(c); err != nil {
			w.Fatal(err)
		}
		w.sent()[0].answer()
		synctest.Wait()
		cancel()
		if reply := w.only.abandon(c); reply.SentAt.IsZero() || len(reply.LateResult) != 1 {
			w.Errorf("abandon = %+v", reply)
		}
	})
}

func TestAnImpatientCallFailsNoOtherAndBreaksNoConnection(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		hasty := w.start(w.Context(), create("a"), within(time.Millisecond))
		w.startAll("b")
		impatient, patient := w.start(w.Context(), create("c"), within(time.Second)), w.startAll("d")[0]
		time.Sleep(time.Millisecond)
		w.want(hasty, ErrTimedOut, wasSent)
		if err := w.sent()[0].ctx.Err(); err != nil {
			w.Errorf("a batch ended with its hasty caller: %v", err)
		}
		w.sent()[0].answer()
		time.Sleep(time.Second)
		w.want(impatient, context.DeadlineExceeded, wasSent)
		if err := w.sent()[2].ctx.Err(); err != nil {
			w.Errorf("the batch ended with %v", err)
		}
		w.sent()[2].answer()
		w.want(patient, nil, wasSent)
	})
}

func TestPatienceCountsFromWhenACallIsSent(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		terms := within(time.Hour)
		terms.TryTimeout = 20 * time.Millisecond
		call := w.start(w.Context(), create("c"), terms)
		time.Sleep(30 * time.Millisecond)
		w.sent()[0].answer()
		time.Sleep(19 * time.Millisecond)
		synctest.Wait()
		if len(call) > 0 {
			w.Fatalf("it ended early, with %v", (<-call).Err)
		}
		time.Sleep(time.Millisecond)
		w.want(call, ErrTimedOut, wasSent)
	})
}

func TestOnlyNewCallsAreRefusedWhenTheQueueIsFull(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		for range maxQueued {
			w.only.newCalls.push(&call{ended: true})
		}
		w.want(w.startAll("claim")[0], ErrOverloaded, notSent)
		w.start(w.Context(), create("record"), dueIn(0))
		w.startAll("next")
		w.wantSent("record | next")
	})
}

func TestLargeAnswersHaveTheirOwnBatchesAndLeaveTimeForSmallOnes(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		large := func(key string) {
			w.start(w.Context(), Op{Kind: Create, Key: key, Value: make([]byte, minLargeBudget)}, within(time.Hour))
		}
		large("x")
		large("y")
		w.sent()[0].answer()
		w.sent()[1].answer()
		w.sent()
		large("x")
		large("y")
		hasty := w.start(w.Context(), create("y"), within(time.Millisecond))
		w.startAll("a", "b")
		w.wantSent("x | y | x | a | b")
		time.Sleep(time.Millisecond)
		w.want(hasty, ErrTimedOut, notSent)
		w.sent()[2].answer()
		w.wantSent("x | y | x | a | b")
		time.Sleep(2 * time.Millisecond)
		w.wantSent("x | y | x | a | b | y")
	})
}

func TestASlowShardHoldsUpNoOther(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.Queue = NewQueue(Config{Send: w.send, MaxBatch: 4, Shard: func(_ context.Context, key string) (string, error) { return key[:1], nil }})
		w.startAll("a1", "a2", "b1")
		w.wantSent("a1 | b1")
	})
}

func TestCloseEndsEveryCall(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		calls := w.startAll("a", "b", "c")
		w.Close()
		for i, call := range append(calls, w.startAll("d")...) {
			w.want(call, backend.ErrClosed, i < 2)
		}
		if w.sent()[0].ctx.Err() == nil {
			w.Error("a batch goes on")
		}
	})
}

func TestACallerThatSendsForItselfStartsTheNextBatch(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.config.HonorsDeadline = true
		type traceKey struct{}
		w.start(context.WithValue(context.Background(), traceKey{}, true), create("a"), within(time.Hour))
		w.startAll("b", "c")
		w.sent()[0].answer()
		w.wantSent("a | b | c")
		if w.sent()[0].ctx.Value(traceKey{}) == nil {
			w.Error("a lone call has lost the values of its context")
		}
	})
}

func TestAStoreThatPanicsOrExitsFailsTheCallAndLeavesNothingBehind(t *testing.T) {
	for want, exit := range map[string]func(){"panicked: hook": func() { panic("hook") }, "no answer": runtime.Goexit} {
		q := NewQueue(Config{Send: func(context.Context, []*Op) { exit() }, MaxBatch: 1})
		if err := q.Do(t.Context(), create("k"), within(time.Hour)).Err; !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("Do = %v", err)
		}
		q.Close()
		q.Wait()
		if s := q.only; s.smallSenders+len(s.inFlight)+s.window.calls > 0 {
			t.Errorf("%d senders, %d batches and %d calls are left", s.smallSenders, len(s.inFlight), s.window.calls)
		}
	}
}

func TestAWindowFullOfNewCallsLetsBegunOnesPass(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.Queue = NewQueue(Config{Send: w.send, MaxBatch: 1, MaxInFlight: maxWrappedCalls})
		for i := range 2 * firstWindow {
			w.startAll(fmt.Sprint(i))
		}
		// Through a wrapper, a Swap is all that shows work to have begun.
		store := NewStore(w.Queue, nil)
		go func() { _, _ = store.Swap(w.Context(), "renewal", []byte("old"), []byte("new"), time.Hour) }()
		if sent := w.sent(); len(sent) != firstWindow+1 || sent[firstWindow].keys[0] != "renewal" {
			w.Errorf("%d calls were sent, and the last is %s", len(sent), sent[len(sent)-1].keys)
		}
	})
}

func TestAWindowAtItsFloorLeavesBegunCallsTheirFirstRoom(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.Queue = NewQueue(Config{Send: w.send, MaxBatch: 1, MaxInFlight: maxWrappedCalls})
		w.startAll("prompt")
		w.sent()[0].answer()
		for round := range 10 { // others have filled the server
			before := len(w.sent())
			for i := range minWindow {
				w.startAll(fmt.Sprint(round, "-", i))
			}
			time.Sleep(300 * time.Millisecond)
			for _, slow := range w.sent()[before:] {
				slow.answer()
			}
		}
		before := len(w.sent())
		for i := range 2 * firstWindow {
			w.start(w.Context(), create(fmt.Sprint(i)), dueIn(time.Second))
		}
		if sent := len(w.sent()) - before; sent != firstWindow {
			w.Errorf("%d calls were sent", sent)
		}
	})
}

func TestBegunCallsKeepTheirOrderWhenOthersLeave(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		first := dueIn(1)
		first.Deadline = time.Now().Add(time.Millisecond)
		w.start(w.Context(), create("first"), first)
		w.start(w.Context(), create("third"), dueIn(3))
		w.start(w.Context(), create("second"), dueIn(2))
		time.Sleep(2 * time.Millisecond)
		w.sent()[0].answer()
		w.wantSent("a | b | second third")
	})
}

func TestALoneCallerInAHurryDoesNotSendForItself(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.config.HonorsDeadline = true
		call := w.start(context.Background(), create("a"), within(time.Millisecond))
		time.Sleep(time.Millisecond)
		w.want(call, ErrTimedOut, wasSent)
	})
}

// However calls come, leave and are answered: none is sent twice, each is told whether it was
// sent, each that stays gets its own answer, and the shard ends empty.
func TestAnyOrderOfEvents(t *testing.T) {
	for seed := range uint64(200) {
		withHeldStore(t, func(w *heldStore) {
			random, calls := newRandom(seed), map[string]<-chan Reply{}
			leave := map[string]context.CancelFunc{}
			for i := range 60 {
				key := fmt.Sprint(i)
				switch step, sent := random.IntN(8), w.sent(); {
				case step < 4:
					ctx, cancel := context.WithCancel(context.Background())
					defer cancel()
					calls[key] = w.start(ctx, create(key), []Terms{within(time.Hour), dueIn(time.Duration(random.IntN(9)))}[step%2])
					leave[key] = cancel
				case step == 4:
					if victim := fmt.Sprint(random.IntN(i + 1)); leave[victim] != nil {
						leave[victim]()
						leave[victim] = nil
					}
				case step == 5:
					time.Sleep(stallAfter)
				case len(sent) > 0:
					sent[random.IntN(len(sent))].answer()
				}
			}
			times := map[string]int{}
			for i := 0; i < len(w.sent()); i++ { //nolint:intrange // answering one batch sends the next
				w.sent()[i].answer()
				for _, key := range w.sent()[i].keys {
					times[key]++
				}
			}
			for key, call := range calls {
				if reply := <-call; times[key] > 1 || reply.SentAt.IsZero() != (times[key] == 0) || reply.Err != nil && leave[key] != nil && !errors.Is(reply.Err, ErrOverloaded) {
					w.Errorf("seed %d: call %s was sent %d times, and got %+v", seed, key, times[key], reply)
				}
			}
			if s := w.only; s.smallSenders+len(s.inFlight)+s.window.calls+s.window.begun+len(s.begunCalls)+s.newCalls.len() != 0 {
				w.Errorf("seed %d: the shard is not empty: %+v", seed, s)
			}
		})
	}
}

func TestBegunCallsThatAreMadeTogetherShareABatch(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a", "b")
		w.start(w.Context(), create("x"), dueIn(time.Second))
		w.start(w.Context(), create("y"), dueIn(2*time.Second))
		replies := make(chan []Reply, 1)
		go func() {
			replies <- w.DoAll(w.Context(), []Op{create("1"), create("bad"), create("3")}, dueIn(time.Minute))
		}()
		w.wantSent("a | b | x y") // there is room for two more
		w.sent()[0].answer()
		w.sent()[1].answer()
		w.wantSent("a | b | x y | 1 bad 3")
		w.sent()[3].answer()
		if got := <-replies; string(got[0].Current) != "1" || !errors.Is(got[1].Err, errBad) || string(got[2].Current) != "3" {
			t.Errorf("the replies are %v", got)
		}
	})
}

func TestWaitReturnsOnlyWhenTheStoreHas(t *testing.T) {
	withHeldStore(t, func(w *heldStore) {
		w.startAll("a")
		w.Close()
		returned := make(chan struct{}, 1)
		go func() {
			w.Wait()
			returned <- struct{}{}
		}()
		synctest.Wait()
		if len(returned) > 0 {
			w.Error("Wait has returned while the store has a batch")
		}
		w.sent()[0].answer()
		<-returned
	})
}
