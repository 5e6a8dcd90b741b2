package recent

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"

	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/record"
)

var prefix = record.PrefixOf("shop")

// A server keeps each state that it has had, so that it can fall back to any.
type server struct {
	life    Server
	records map[string][]byte
	history []map[string][]byte
	ttls    map[string]time.Duration
}

func newServer() *server {
	return &server{life: 1, records: map[string][]byte{}, history: []map[string][]byte{{}}, ttls: map[string]time.Duration{}}
}

func (s *server) send(_ context.Context, ops []*storekit.Op) error {
	for _, op := range ops {
		if op.Kind != storekit.Get && bytes.Equal(s.records[op.Key], op.Old) {
			s.records[op.Key], s.ttls[op.Key] = op.Value, op.TTL
			if op.Kind == storekit.Delete {
				delete(s.records, op.Key)
			}
			s.history = append(s.history, maps.Clone(s.records))
		}
		op.Current, op.Err = s.records[op.Key], nil
	}
	return nil
}

func (s *server) fallBack(to int) {
	s.life++
	s.history = s.history[:to+1]
	s.records = maps.Clone(s.history[to])
}

// write replaces whatever stands, or deletes it, and takes a millisecond.
func (s *server) write(l *Log, key string, value []byte, ttl time.Duration) {
	op := &storekit.Op{Kind: storekit.Swap, Key: key, Old: s.records[key], Value: value, TTL: ttl}
	if value == nil {
		op.Kind = storekit.Delete
		l.Deleting(key, op.Old)
	}
	trip := Trip{Server: s.life, Sent: time.Now()}
	_ = s.send(context.Background(), []*storekit.Op{op})
	time.Sleep(time.Millisecond)
	trip.Answered = time.Now()
	l.Wrote(trip, key, value, ttl, true)
	time.Sleep(time.Millisecond)
	l.WasAlive(s.life, time.Now())
}

func (s *server) restore(l *Log) Tally {
	tally, _ := l.Restoration(s.life, s.send).All(context.Background(), func(string) bool { return true })
	return tally
}

func claim(owner byte, horizon time.Duration) []byte {
	return record.Work{Tag: record.Claim, Owner: record.Nonce{owner}, Horizon: horizon}.Encode()
}

func result(owner byte, size int) []byte {
	return record.Work{Tag: record.Result, Owner: record.Nonce{owner}, Result: make([]byte, size)}.Encode()
}

// A fleet is three processes that use one server as a Guard would.
type fleet struct {
	*server
	logs    []*Log
	nonces  int
	holders map[string]*Log // of the calls that run
	claims  map[string]int  // of each key so far
}

func (f *fleet) nonce() (n record.Nonce) {
	f.nonces++
	copy(n[:], strconv.Itoa(f.nonces))
	return n
}

func (f *fleet) call(t *rapid.T) {
	name, l := rapid.StringMatching("[abc]").Draw(t, "key"), f.logs[rapid.IntRange(0, 2).Draw(t, "process")]
	keys := prefix.CallKeys(name)
	work, _ := record.DecodeWork(f.records[keys.Record])
	journal, _ := record.DecodeJournal(f.records[keys.Journal])
	if work.Tag == 0 {
		f.holders[name] = l
		f.claims[keys.Record]++
		f.write(l, keys.Record, record.Work{Tag: record.Claim, Owner: f.nonce()}.Encode(), time.Hour)
		journal.Owner, journal.Writes = f.nonce(), 0
		f.write(l, keys.Journal, journal.Encode(), time.Hour)
		return
	}
	if work.Tag != record.Claim {
		return
	}
	l = f.holders[name]
	switch rapid.SampledFrom([]string{"renew", "step", "step", "release", "record"}).Draw(t, "action") {
	case "renew":
		work.Horizon += time.Second
		f.write(l, keys.Record, work.Encode(), time.Hour)
	case "step":
		if last := len(journal.Steps) - 1; last >= 0 && !journal.Steps[last].IsFinished() {
			journal.Steps[last].Tag = record.Done
		} else {
			journal.Steps = append(journal.Steps, record.Step{Tag: record.Begun, Name: strconv.Itoa(last)})
		}
		journal.Writes++
		f.write(l, keys.Journal, journal.Encode(), time.Hour)
	case "release":
		f.write(l, keys.Record, nil, 0)
	case "record":
		work.Tag = record.Done
		f.write(l, keys.Record, work.Encode(), time.Hour)
	}
}

func (f *fleet) transition(t *rapid.T) {
	key := prefix.Key(record.KindState, rapid.StringMatching("[ab]").Draw(t, "key"))
	state, _ := record.DecodeState(f.records[key])
	next := record.State{Steps: state.Steps + 1, Trail: make([]record.StepID, min(state.Steps+1, record.TrailLength)), State: "s"}
	f.write(f.logs[rapid.IntRange(0, 2).Draw(t, "process")], key, next.Encode(), time.Hour)
}

func (f *fleet) token(t *rapid.T) {
	key := prefix.Key(record.KindToken, strconv.Itoa(f.nonces))
	f.write(f.logs[0], key, record.Issued(), time.Hour)
	f.write(f.logs[rapid.IntRange(0, 2).Draw(t, "process")], key, record.Used(f.nonce()), time.Hour)
}

// meaning leaves out the owners of journals that nobody holds. Whoever comes next takes those over.
func (f *fleet) meaning() map[string]string {
	meaning := map[string]string{}
	for key, value := range f.records {
		if journal, err := record.DecodeJournal(value); err == nil && !record.IsClaim(f.records[record.WorkKeyOf(key)]) {
			value = fmt.Append(nil, journal.Steps)
		}
		meaning[key] = string(value)
	}
	return meaning
}

func (f *fleet) crash(t *rapid.T) {
	want := f.meaning()
	f.fallBack(rapid.IntRange(0, len(f.history)-1).Draw(t, "what survives"))
	for _, i := range rapid.Permutation([]int{0, 1, 2}).Draw(t, "order") {
		// The first try may lose the reply to its reads, or to its writes.
		lost := rapid.IntRange(0, 2).Draw(t, "lost reply")
		r := f.logs[i].Restoration(f.life, func(ctx context.Context, ops []*storekit.Op) error {
			_ = f.send(ctx, ops)
			time.Sleep(time.Millisecond)
			lost--
			return map[bool]error{true: errors.New("lost")}[lost == 0]
		})
		for range 2 {
			_, _ = r.All(t.Context(), func(string) bool { return true })
		}
		time.Sleep(time.Millisecond)
	}
	// A log has only the last release of a key. A claim from before that may come back, until it expires.
	for key, claims := range f.claims {
		if claims > 1 && want[key] == "" && record.IsClaim(f.records[key]) {
			f.write(NewLog(0), key, nil, 0)
		}
	}
	if got := f.meaning(); !maps.Equal(got, want) {
		t.Fatalf("the server has\n%q, and had\n%q", got, want)
	}
}

func TestAServerGetsBackWhatItHad(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rapid.SyncTest(t, func(t *rapid.T) {
			f := &fleet{server: newServer(), logs: []*Log{NewLog(1 << 20), NewLog(1 << 20), NewLog(1 << 20)}, holders: map[string]*Log{}, claims: map[string]int{}}
			t.Repeat(map[string]func(*rapid.T){"call": f.call, "another call": f.call, "transition": f.transition, "token": f.token, "crash": f.crash})
		})
	})
}

// inBubble runs a test on a clock of its own.
func inBubble(t *testing.T, test func(t *testing.T, s *server, l *Log)) {
	synctest.Test(t, func(t *testing.T) { test(t, newServer(), NewLog(10_000)) })
}

func wantKeys(t *testing.T, s *server, want ...string) {
	t.Helper()
	if got := slices.Sorted(maps.Keys(s.records)); !slices.Equal(got, want) {
		t.Errorf("the server has %q, want %q", got, want)
	}
}

func TestAWinThatNobodyWasToldOfYields(t *testing.T) {
	state := func(name string) []byte {
		return record.State{Steps: 1, Trail: make([]record.StepID, 1), State: name}.Encode()
	}
	for _, rivals := range [][2][]byte{
		{claim(1, 0), claim(2, time.Hour)}, {result(1, 1), claim(2, 0)},
		{record.Used(record.Nonce{1}), record.Used(record.Nonce{2})}, {state("a"), state("b")}, {state("a"), record.Blank()},
	} {
		inBubble(t, func(t *testing.T, s *server, l *Log) {
			s.write(l, "k", rivals[0], time.Hour)
			s.fallBack(0)
			s.records["k"] = rivals[1]
			if tally := s.restore(l); tally != (Tally{Restored: 1}) || !bytes.Equal(s.records["k"], rivals[0]) {
				t.Errorf("%q stands after %+v, and %q was acknowledged", s.records["k"], tally, rivals[0])
			}
		})
	}
}

func TestOnlyLiveRecordsComeBack(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(l, "too old", result(1, 1), 48*time.Hour)
		time.Sleep(maxAge)
		s.write(l, "live", result(2, 1), time.Hour)
		s.write(l, "expired", result(3, 1), 20*time.Minute)
		s.write(l, "issued", record.Issued(), time.Hour)
		s.write(l, "foreign", []byte("v"), time.Hour)
		s.write(l, "forgotten", result(4, 1), time.Hour)
		l.FoundAbsent(Trip{Server: 1, Sent: time.Now(), Answered: time.Now()}, "forgotten")
		l.FoundAbsent(Trip{Server: 1, Sent: time.Now().Add(-time.Second), Answered: time.Now()}, "live") // this read is older than the write
		l.Deleting("live", claim(9, 0))
		time.Sleep(30 * time.Minute)
		l.WasAlive(1, time.Now())
		s.fallBack(0)
		s.restore(l)
		wantKeys(t, s, "live")
		if ttl := s.ttls["live"]; ttl > 30*time.Minute || ttl < 30*time.Minute-time.Second {
			t.Errorf("its TTL is %v", ttl)
		}
	})
}

func TestExpiredLocksTakeNoRoom(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(l, "result", result(1, 1), time.Hour)
		for i := range 1000 {
			s.write(l, strconv.Itoa(i), claim(2, 0), 10*time.Millisecond)
		}
		s.write(l, "too large", result(3, l.limit), time.Hour)
		time.Sleep(time.Second)
		s.fallBack(0)
		s.restore(l)
		wantKeys(t, s, "result")
	})
}

func TestAWriteThatIsTooLargeTakesItsKeyOutOfTheLog(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(l, "k", claim(1, 0), time.Hour)
		s.write(l, "k", result(1, l.limit), time.Hour)
		if len(l.writes) != 0 {
			t.Errorf("the log has %d writes", len(l.writes))
		}
	})
}

func TestAFullLogDropsItsOldest(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		for i, ttl := range []time.Duration{time.Minute, time.Hour, time.Hour, time.Minute, time.Hour} {
			s.write(l, strconv.Itoa(i), result(1, l.limit/4), ttl)
		}
		s.fallBack(0)
		s.restore(l)
		wantKeys(t, s, "2", "3", "4")
	})
}

func TestALateAnswerReplacesNoLaterWrite(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		renewal := Trip{Server: 1, Sent: time.Now()}
		s.write(l, "recorded", result(1, 1), time.Hour)
		s.write(l, "released", claim(2, 0), time.Hour)
		s.write(l, "released", nil, 0)
		renewal.Answered = time.Now()
		l.Wrote(renewal, "recorded", claim(1, time.Second), time.Hour, true)
		l.Wrote(renewal, "released", claim(2, time.Second), time.Hour, true)
		s.fallBack(0)
		s.restore(l)
		if wantKeys(t, s, "recorded"); !bytes.Equal(s.records["recorded"], result(1, 1)) {
			t.Errorf("%q stands", s.records["recorded"])
		}
	})
}

func TestAWriteThatWasOnlyFoundVouchesForNothing(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		s.write(NewLog(0), "retried", result(1, 1), time.Hour) // the reply is lost
		s.write(l, "between", result(2, 1), time.Hour)
		l.Wrote(Trip{Server: 1, Sent: time.Now(), Answered: time.Now()}, "retried", result(1, 1), time.Hour, false)
		l.WasAlive(1, time.Now().Add(time.Second))
		s.fallBack(1)
		s.restore(l)
		wantKeys(t, s, "between", "retried")
	})
}

func TestARefusedWriteIsCountedAndHoldsUpNoOther(t *testing.T) {
	inBubble(t, func(t *testing.T, s *server, l *Log) {
		for _, key := range []string{"a", "elsewhere", "refused"} {
			s.write(l, key, result(1, 1), time.Hour)
		}
		s.fallBack(0)
		r := l.Restoration(s.life, func(ctx context.Context, ops []*storekit.Op) error {
			for _, op := range ops {
				if op.Key == "refused" {
					op.Err = errors.New("no")
				} else {
					_ = s.send(ctx, []*storekit.Op{op})
				}
			}
			return nil
		})
		tally, err := r.All(t.Context(), func(key string) bool { return key != "elsewhere" })
		if wantKeys(t, s, "a"); tally != (Tally{Restored: 1, Failed: 1}) || err != nil {
			t.Errorf("All = %+v, %v", tally, err)
		}
	})
}
