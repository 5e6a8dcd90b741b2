package lease

// WantsPatch is [dispatch.Queue.WantsPatch].
func (s *Store) WantsPatch(oldSize int) bool { return s.queue.WantsPatch(oldSize) }
