package dedupkafka_test

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/dedup/dedup/integration/brokertest"
)

// retryAfter sets how soon the client reports a deletion, which it does only after several tries.
func retryAfter(pause time.Duration) kgo.Opt {
	return kgo.RetryBackoffFn(func(int) time.Duration { return pause })
}

// A clientWatch is a hook that sees Consume's clients come and go.
type clientWatch struct {
	made           atomic.Int64
	newest, closed atomic.Pointer[time.Time]
}

func (w *clientWatch) OnNewClient(*kgo.Client) {
	w.newest.Store(new(time.Now()))
	w.made.Add(1)
}

func (w *clientWatch) OnClientClosed(*kgo.Client) { w.closed.Store(new(time.Now())) }

func TestATopicThatIsDeletedAndCreatedAgain(t *testing.T) {
	for name, test := range map[string]struct{ regex, awaitDeletion bool }{
		"at once": {}, "by a pattern": {regex: true}, "after a while": {awaitDeletion: true},
	} {
		t.Run(name, func(t *testing.T) {
			l, ids := newTopic(t, start(t), 1), brokertest.IDs(8)
			l.Produce(0, ids[:3]...)
			opts := []kgo.Opt{retryAfter(50 * time.Millisecond)}
			if test.regex {
				opts = append(opts, kgo.ConsumeRegex())
			}
			l.consume(nil, opts...)
			l.AwaitCommit(0, 3)
			must(t, errOf(l.Admin.DeleteTopic(t.Context(), l.ID)))
			if test.awaitDeletion {
				time.Sleep(time.Second) // the consumer fetches while there is no topic
			}
			l.Make(2)
			l.Produce(0, ids[3:7]...)
			l.Produce(1, ids[7])
			l.Ran.Await(t, ids...)
			l.AwaitCommit(0, 4)
			l.AwaitCommit(1, 1)
		})
	}
}

// Before Kafka 4.2 a commit names its topic, and the broker cannot tell which topic of that name is meant.
func TestALateCommitStaysOffTheNewTopic(t *testing.T) {
	b, _ := startFake(t, kfake.MaxVersions(kversion.V3_9_0()))
	l, ids := newTopic(t, b, 1), brokertest.IDs(15)
	l.Produce(0, ids[:5]...)
	var recreated atomic.Bool
	stop := l.consume(func(r *kgo.Record) error {
		if r.Offset == 3 && !recreated.Load() {
			return errors.New("stuck")
		}
		return nil
	}, retryAfter(time.Minute), kgo.MetadataMinAge(time.Minute)) // The client must not notice the new topic by itself.
	l.AwaitCommit(0, 3)
	l.Recreate()
	l.Produce(0, ids[5:]...)
	recreated.Store(true)
	l.Ran.Await(t, ids[:5]...)
	l.AwaitLog("leaving a topic out of a commit")
	stop()
	l.consume(nil)
	l.AwaitCommit(0, 10)
	l.Ran.Await(t, ids...)
}

func TestAnUnknownTopicIDAloneIsNoDeletion(t *testing.T) {
	b, cluster := startFake(t)
	l := newTopic(t, b, 1)
	l.Produce(0, "before")
	var clients clientWatch
	l.consume(nil, kgo.WithHooks(&clients), kgo.KeepRetryableFetchErrors(), kgo.DisableFetchSessions(), retryAfter(50*time.Millisecond))
	l.AwaitCommit(0, 1)
	var refusals atomic.Int64
	cluster.ControlKey(int16(kmsg.Fetch), func(request kmsg.Request) (kmsg.Response, error, bool) {
		if refusals.Add(1) < 10 {
			cluster.KeepControl()
		} else {
			cluster.DropControl()
		}
		response := request.ResponseKind().(*kmsg.FetchResponse)
		for _, asked := range request.(*kmsg.FetchRequest).Topics {
			response.Topics = append(response.Topics, kmsg.FetchResponseTopic{
				TopicID: asked.TopicID, Partitions: []kmsg.FetchResponseTopicPartition{{ErrorCode: kerr.UnknownTopicID.Code, PreferredReadReplica: -1}},
			})
		}
		return response, nil, true
	})
	l.Await("the refusals", func() bool { return refusals.Load() >= 10 })
	l.Produce(0, "after")
	l.AwaitCommit(0, 2)
	if made := clients.made.Load(); made != 1 {
		t.Errorf("Consume made %d clients", made)
	}
}

func TestARejoinPausesAndOutlastsAnOutageAndASlowHandler(t *testing.T) {
	l := newTopic(t, start(t), 1)
	l.Produce(0, "slow")
	var (
		clients clientWatch
		mended  atomic.Bool
		slow    sync.Mutex
	)
	slow.Lock()
	defer slow.Unlock()
	l.consume(func(r *kgo.Record) error {
		if string(r.Value) == "slow" {
			slow.Lock()
			defer slow.Unlock()
		}
		return nil
	}, retryAfter(50*time.Millisecond), kgo.WithHooks(&clients), kgo.Dialer(func(ctx context.Context, network, addr string) (net.Conn, error) {
		if clients.closed.Load() != nil && !mended.Load() {
			return nil, errors.New("the broker is down")
		}
		return new(net.Dialer).DialContext(ctx, network, addr)
	}))
	l.AwaitCommit(0, 0)
	l.Recreate()
	l.Produce(0, "new")
	l.AwaitLog("cannot reach Kafka")
	mended.Store(true)
	l.Ran.Await(t, "new")
	if pause := clients.newest.Load().Sub(*clients.closed.Load()); pause < time.Second {
		t.Errorf("the consumer joined again after only %v", pause)
	}
}
