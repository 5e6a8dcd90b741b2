package rpc

import (
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"unicode"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// This file finds mistyped names in Methods. A service that is not registered may still exist, since
// gogo/protobuf has a registry of its own, which cannot be read without linking it into every program.

// mayBeUnary reports false for a name that is known to be wrong before any call has come.
func mayBeUnary(fullMethod string) bool {
	serviceName, methodName := splitMethod(fullMethod)
	if !strings.HasPrefix(fullMethod, "/") || !serviceName.IsValid() || !methodName.IsValid() {
		return false
	}
	if registeredService(serviceName) == nil {
		return mayLinkGogo() && !resemblesRegistered(serviceName, methodName)
	}
	method := describe(fullMethod)
	return method != nil && !method.IsStreamingClient() && !method.IsStreamingServer()
}

// mayLinkGogo reports whether this program may have gogo/protobuf, or a fork such as cosmos/gogoproto.
// Some binaries, such as tests, list no modules, and so may have any.
func mayLinkGogo() bool {
	build, ok := debug.ReadBuildInfo()
	if !ok || len(build.Deps) == 0 {
		return true
	}
	return slices.ContainsFunc(build.Deps, func(module *debug.Module) bool { return strings.Contains(module.Path, "gogo") })
}

// resemblesRegistered reports whether a registered service has this method, and nearly this name.
// A name with other digits is taken for another version of the service, and not for a typo.
func resemblesRegistered(serviceName protoreflect.FullName, methodName protoreflect.Name) (found bool) {
	protoregistry.GlobalFiles.RangeFiles(func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			a, b := string(service.FullName()), string(serviceName)
			lacksPackage := string(service.Name()) == b
			isNear := digitsOf(a) == digitsOf(b) && isWithinEdits(a, b, 2)
			if service.Methods().ByName(methodName) != nil && (lacksPackage || isNear) {
				found = true
			}
		}
		return !found
	})
	return found
}

func digitsOf(name string) string {
	return strings.Join(strings.FieldsFunc(name, func(r rune) bool { return !unicode.IsDigit(r) }), ".")
}

// isWithinEdits reports whether a becomes b if at most so many bytes are added, dropped or changed.
func isWithinEdits(a, b string, edits int) bool {
	switch {
	case a == "" || b == "":
		return len(a)+len(b) <= edits
	case a[0] == b[0]:
		return isWithinEdits(a[1:], b[1:], edits)
	case edits == 0:
		return false
	default:
		return isWithinEdits(a[1:], b, edits-1) || isWithinEdits(a, b[1:], edits-1) || isWithinEdits(a[1:], b[1:], edits-1)
	}
}

// checkMethods is for a call that is about to run unprotected.
// It returns an error if a name in Methods may have been meant for that call.
func (s *Server) checkMethods(req Request) error {
	result, ok := s.typos.Load(req.Method)
	if !ok {
		result = findTypo(s.methods, req)
		s.typos.Store(req.Method, result)
	}
	err, _ := result.(error)
	return err
}

func findTypo(names []string, called Request) error {
	calledService, _ := splitMethod(called.Method)
	// A server that was written by hand need not have a Go method for each of its own.
	isGenerated := ResponseTypeOf(called.Service, called.Method) != nil
	for _, name := range names {
		service, _ := splitMethod(name)
		if registeredService(service) != nil {
			continue
		}
		isMissing := service == calledService && isGenerated && ResponseTypeOf(called.Service, name) == nil
		if isMissing || isSpellingOf(name, called.Method) {
			return fmt.Errorf("dedup: Methods names %q, which the server of %q does not have as a unary method", name, called.Method)
		}
	}
	return nil
}

// isSpellingOf reports whether two names differ only in case and underscores.
func isSpellingOf(a, b string) bool {
	return strings.EqualFold(strings.ReplaceAll(a, "_", ""), strings.ReplaceAll(b, "_", ""))
}
