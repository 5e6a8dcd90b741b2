// Package watermill_test tests mq/dedupwatermill on RabbitMQ, through watermill-amqp, and with an inbox.
package watermill_test

import (
	"bufio"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"testing"

	"github.com/ThreeDotsLabs/watermill"
	"github.com/ThreeDotsLabs/watermill-amqp/v3/pkg/amqp"
	"github.com/ThreeDotsLabs/watermill/message"
	"github.com/rabbitmq/amqp091-go"

	"github.com/dedup/dedup/integration/testserver"
)

var kills = flag.Int("kills", 3, "how many consumer processes to end with SIGKILL")

// ordersPerKill are sent before each process starts, so that it always finds its victim.
const ordersPerKill = 50

func TestKills(t *testing.T) {
	testserver.Slow(t)
	brokerURL := "amqp://guest:guest@" + testserver.StartRabbitMQ(t).Addr
	redisURL := "redis://" + testserver.StartRedis(t, testserver.Options{}).Addr

	t.Run("a Guard loses no order and no receipt", func(t *testing.T) {
		t.Parallel()
		s := newSupervisor(t, childConfig{BrokerURL: brokerURL, GuardURL: redisURL})
		s.runWithKills(*kills, hadEffect, isRecorded, isOut)
		receipts := s.receipts()
		var repeats, copies, changed int
		for id, uuids := range receipts {
			repeats += s.effects[id] - 1
			copies += len(uuids) - 1
			changed += len(slices.Compact(uuids)) - 1
		}
		t.Logf("RESULT guard: %d kills, %d orders; lost: %d orders, %d receipts; %d effects repeated; %d receipts again, %d with another UUID; %d unrecorded",
			*kills, s.orders, s.orders-len(s.effects), s.orders-len(receipts), repeats, copies, changed, s.unrecorded)
		// The store is healthy. But work may go unrecorded if a starved machine stalls the process.
		if len(s.effects) != s.orders || len(receipts) != s.orders || copies == 0 || changed > s.unrecorded || repeats > *kills*routers+s.unrecorded {
			t.Fail()
		}
	})

	t.Run("the obvious glue loses a receipt", func(t *testing.T) {
		t.Parallel()
		s := newSupervisor(t, childConfig{BrokerURL: brokerURL, GuardURL: redisURL, UsesGlue: true})
		s.runWithKills(1, isRecorded)
		lost := s.orders - len(s.receipts())
		t.Logf("RESULT glue: 1 kill, %d orders, %d receipts lost", s.orders, lost)
		if lost == 0 {
			t.Fail()
		}
	})

	t.Run("an inbox has each effect once", func(t *testing.T) {
		t.Parallel()
		db := startDatabase(t)
		s := newSupervisor(t, childConfig{BrokerURL: brokerURL, InboxURL: db.url})
		s.runWithKills(*kills, hadEffect, isRecorded)
		effects := db.effects(t)
		distinct := len(slices.Compact(slices.Clone(effects)))
		t.Logf("RESULT inbox: %d kills, %d orders, %d lost, %d repeated", *kills, s.orders, s.orders-distinct, len(effects)-distinct)
		if distinct != s.orders || len(effects) != s.orders {
			t.Fail()
		}
	})
}

// A supervisor sends orders, and runs one consumer process after another.
type supervisor struct {
	t         *testing.T
	config    childConfig
	publisher message.Publisher
	channel   *amqp091.Channel

	orders     int
	effects    map[string]int // by id
	unrecorded int
}

func newSupervisor(t *testing.T, config childConfig) *supervisor {
	config.Orders = "orders-" + watermill.NewUUID()
	config.Receipts = "receipts-" + watermill.NewUUID()
	publisher, err := amqp.NewPublisher(amqpConfig(config.BrokerURL), watermill.NopLogger{})
	must(t, err)
	t.Cleanup(func() { must(t, publisher.Close()) })
	channel, err := publisher.Connection().Channel()
	must(t, err)
	for _, queue := range []string{config.Orders, config.Receipts} {
		must(t, errOf(channel.QueueDeclare(queue, true, false, false, false, nil)))
	}
	return &supervisor{t: t, config: config, publisher: publisher, channel: channel, effects: map[string]int{}}
}

// runWithKills kills processes at each of the points in turn, and then has the rest handled. Every fifth order is sent twice.
func (s *supervisor) runWithKills(kills int, points ...event) {
	for kill := range kills {
		for range ordersPerKill {
			s.orders++
			order := message.NewMessage(fmt.Sprint("order-", s.orders), nil)
			must(s.t, s.publisher.Publish(s.config.Orders, order))
			if s.orders%5 == 0 {
				must(s.t, s.publisher.Publish(s.config.Orders, order))
			}
		}
		stop := s.start(points[kill%len(points)])
		stop()
		s.awaitQueue("the killed consumers to be gone", func(q amqp091.Queue) bool { return q.Consumers == 0 })
	}
	// A queue does not count the messages that a consumer holds, so it is known to be empty only once that has stopped.
	for isEmpty := false; !isEmpty; {
		stop := s.start("")
		s.awaitQueue("the orders to be taken", func(q amqp091.Queue) bool { return q.Messages == 0 && q.Consumers == routers })
		stop()
		queue := s.awaitQueue("the consumers to be gone", func(q amqp091.Queue) bool { return q.Consumers == 0 })
		isEmpty = queue.Messages == 0
	}
}

func (s *supervisor) awaitQueue(what string, condition func(amqp091.Queue) bool) (queue amqp091.Queue) {
	testserver.Eventually(s.t, what, func() (err error) {
		queue, err = s.channel.QueueDeclarePassive(s.config.Orders, true, false, false, false, nil)
		if err == nil && !condition(queue) {
			err = fmt.Errorf("the queue is %+v", queue)
		}
		return err
	})
	return queue
}

// start starts a process. stop waits for its kill if it dies at a point, and otherwise shuts it down.
func (s *supervisor) start(diesAt event) (stop func()) {
	config := s.config
	config.DiesAt = diesAt
	encoded, err := json.Marshal(config)
	must(s.t, err)
	cmd := exec.CommandContext(s.t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), childVariable+"="+string(encoded))
	cmd.Stderr = os.Stderr
	input, err := cmd.StdinPipe()
	must(s.t, err)
	output, err := cmd.StdoutPipe()
	must(s.t, err)
	must(s.t, cmd.Start())

	wasKilled := make(chan bool, 1)
	go func() { wasKilled <- s.follow(cmd.Process, bufio.NewScanner(output)) }()
	return func() {
		if diesAt == "" {
			_ = input.Close()
		}
		killed := <-wasKilled
		err := cmd.Wait()
		if killed != (diesAt != "") || killed != (err != nil) {
			s.t.Fatalf("a consumer ended with %v; killed: %v", err, killed)
		}
	}
}

// follow reads a process's lines until it ends.
func (s *supervisor) follow(process *os.Process, lines *bufio.Scanner) (killed bool) {
	for lines.Scan() {
		var l line
		if err := json.Unmarshal(lines.Bytes(), &l); err != nil {
			s.t.Errorf("a consumer printed %q", lines.Text())
		}
		switch l.Event {
		case hadEffect:
			s.effects[l.ID]++
		case isUnrecorded:
			s.unrecorded++
		case awaitsKill:
			_ = process.Kill() // Wait tells whether that has worked.
			killed = true
		}
	}
	return killed
}

// receipts takes all receipts from the broker, and returns their UUIDs by the order's id.
func (s *supervisor) receipts() map[string][]string {
	uuids := map[string][]string{}
	for {
		delivery, found, err := s.channel.Get(s.config.Receipts, true)
		must(s.t, err)
		if !found {
			return uuids
		}
		receipt, err := amqp.DefaultMarshaler{}.Unmarshal(delivery)
		must(s.t, err)
		id := string(receipt.Payload)
		uuids[id] = append(uuids[id], receipt.UUID)
	}
}
