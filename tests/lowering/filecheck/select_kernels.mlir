// CHECK-LABEL: func.func @packed_weight
// CHECK: "anychip.weight"() {group = 1 : i64, key = "w", panel = 16{{.*}} -> !torch.vtensor<[2,8,16],f32>
// CHECK: flow.dispatch @{{.*}}matmul
!x = !torch.vtensor<[?,8],f32>
!w = !torch.vtensor<[20,8],f32>
!y = !torch.vtensor<[?,20],f32>
func.func @packed_weight(%x: !x {anychip.shape = "n, 8"}) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) {anychip.shape = "n, 20"} : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: func.func @transposed_operand_is_read_in_place
// CHECK-NOT: torch.aten.permute
// CHECK: flow.dispatch @{{.*}}attention
!x = !torch.vtensor<[1,8,2,4],f32>
!t = !torch.vtensor<[1,2,8,4],f32>
func.func @transposed_operand_is_read_in_place(%x: !x) -> !t {
  %none = torch.constant.none
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %3 = torch.constant.int 3
  %order = torch.prim.ListConstruct %0, %2, %1, %3 : (!torch.int, !torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %q = torch.aten.permute %x, %order : !x, !torch.list<int> -> !t
  %r = torch.operator "anychip.attention"(%q, %q, %q, %none) {causal = false, scale = 0.5, empty_rows = "zero"} : (!t, !t, !t, !torch.none) -> !t
  return %r : !t
}

// -----
// CHECK-LABEL: func.func @declined
// CHECK: anychip.linear
!t = !torch.vtensor<[8,8],f64>
func.func @declined(%x: !t) -> !t {
  %none = torch.constant.none
  %y = torch.operator "anychip.linear"(%x, %x, %none, %none) : (!t, !t, !torch.none, !torch.none) -> !t
  return %y : !t
}
