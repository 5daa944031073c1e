// CHECK-LABEL: @with_a_tensor
// CHECK: util.optimization_barrier
// CHECK: %[[FIRST:.*]] = torch_c.from_builtin_tensor
// CHECK: torch.prim.Loop %arg0, %true, init(%[[FIRST]])
// CHECK: torch.aten.tanh
// CHECK: util.optimization_barrier
// CHECK: %[[NEXT:.*]] = torch_c.from_builtin_tensor
// CHECK: torch.prim.Loop.condition %true, iter(%[[NEXT]]
!x = !torch.vtensor<[?],f32>
func.func @with_a_tensor(%limit: !torch.int, %x: !x) -> !x {
  %true = torch.constant.bool true
  %last = torch.prim.Loop %limit, %true, init(%x) {
  ^bb0(%turn: !torch.int, %carried: !x):
    %next = torch.aten.tanh %carried : !x -> !x
    torch.prim.Loop.condition %true, iter(%next : !x)
  } : (!torch.int, !torch.bool, !x) -> !x
  return %last : !x
}

// -----
// CHECK-LABEL: @with_a_number
// CHECK-NOT: util.optimization_barrier
// CHECK: return
func.func @with_a_number(%limit: !torch.int) -> !torch.int {
  %true = torch.constant.bool true
  %last = torch.prim.Loop %limit, %true, init(%limit) {
  ^bb0(%turn: !torch.int, %carried: !torch.int):
    torch.prim.Loop.condition %true, iter(%turn : !torch.int)
  } : (!torch.int, !torch.bool, !torch.int) -> !torch.int
  return %last : !torch.int
}
