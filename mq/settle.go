package mq

import (
	"maps"
	"slices"
	"sync"
	"time"
)

// This file has what a stream tells its broker: verdicts and heartbeats.

// finish takes a message off the schedule, which lets the next of its group run, and queues
// its one verdict (invariant 1). It needs s.mu.
func (s *Stream[M]) finish(m *message[M], verdict Verdict) {
	s.schedule.remove(m)
	s.queueVerdict(m, verdict)
}

// queueVerdict has a verdict sent. Verdicts that come while Settle is busy share its next call. It needs s.mu.
func (s *Stream[M]) queueVerdict(m *message[M], verdict Verdict) {
	if m.parked {
		s.parked--
	}
	s.verdicts = append(s.verdicts, Settlement[M]{m.Message, verdict, m.index})
	if !s.settling {
		s.settling = true
		s.goroutines.Go(s.settle)
	}
}

// settle passes verdicts on until none is left.
func (s *Stream[M]) settle() {
	s.mu.Lock()
	for len(s.verdicts) > 0 {
		verdicts := s.verdicts
		s.verdicts = nil
		s.mu.Unlock()

		s.heartbeats.remove(verdicts)
		left := s.tellBroker(verdicts)

		s.mu.Lock()
		s.left += int64(left)
		s.unsettled.Add(-len(verdicts))
		s.announceRoom()
	}
	s.settling = false
	s.mu.Unlock()
}

// tellBroker returns how many messages have left the stream.
func (s *Stream[M]) tellBroker(verdicts []Settlement[M]) (left int) {
	if s.broker.Commit != nil {
		return s.commit(verdicts)
	}
	if err := s.broker.Settle(verdicts); err != nil {
		s.consumer.config.Logger.WarnContext(s.running, "dedup: a message was not settled, and will come again",
			"messages", len(verdicts), "error", err)
	}
	return len(verdicts)
}

// heartbeats has the messages that the broker must not take back: all that have not gone to Settle.
type heartbeats[M any] struct {
	// mu is held during a heartbeat, since a heartbeat that came after a verdict would undo the verdict's delay.
	mu   sync.Mutex
	held map[int64]M // by index; nil if the broker needs no heartbeats
}

func (h *heartbeats[M]) add(messages []*message[M]) {
	if h.held == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, m := range messages {
		h.held[m.index] = m.Message
	}
}

func (h *heartbeats[M]) remove(settled []Settlement[M]) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, s := range settled {
		delete(h.held, s.Index)
	}
}

func (h *heartbeats[M]) send(heartbeat func([]M) error) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.held) == 0 {
		return nil
	}
	return heartbeat(slices.Collect(maps.Values(h.held)))
}

func (s *Stream[M]) sendHeartbeats(ticks *time.Ticker) {
	defer ticks.Stop()
	for {
		select {
		case <-ticks.C:
		case <-s.open.Done():
			return
		}
		if err := s.heartbeats.send(s.broker.Heartbeat); err != nil {
			s.consumer.config.Logger.WarnContext(s.running, "dedup: a heartbeat failed, so the broker may deliver held messages again",
				"error", err)
		}
	}
}
