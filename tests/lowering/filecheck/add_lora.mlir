// CHECK-LABEL: @after_the_residual
// CHECK: %[[SUMS:.*]] = torch.operator "anychip.linear"(%arg0, %{{.*}}, %{{.*}}, %arg5)
// CHECK: "anychip.lora"(%[[SUMS]], %arg0, %arg3, %arg1, %arg2) {max_rank = 4{{.*}}widths = "2,2"}
!x = !torch.vtensor<[5,6],f32>
!w = !torch.vtensor<[4,6],f32>
!y = !torch.vtensor<[5,4],f32>
!p = !torch.vtensor<[?,16],f32>
func.func @after_the_residual(%x: !x, %r: !torch.vtensor<[5,2],si32>, %t: !torch.vtensor<[?,19],si32>, %p: !p, %q: !p, %s: !y) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %s) : (!x, !w, !torch.none, !y) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @before_the_activation_and_its_residual
// CHECK: %[[SUMS:.*]] = torch.operator "anychip.linear"(%arg0, %{{.*}}, %none{{.*}}, %none{{[_0-9]*}}) :
// CHECK: %[[Y:.*]] = torch.operator "anychip.lora"(%[[SUMS]], {{.*}}activation = "relu"
// CHECK: torch.aten.add.Tensor %[[Y]], %arg5
!x = !torch.vtensor<[5,6],f32>
!w = !torch.vtensor<[4,6],f32>
!y = !torch.vtensor<[5,4],f32>
!p = !torch.vtensor<[?,16],f32>
func.func @before_the_activation_and_its_residual(%x: !x, %r: !torch.vtensor<[5,2],si32>, %t: !torch.vtensor<[?,19],si32>, %p: !p, %q: !p, %s: !y) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %s) {activation = "relu"} : (!x, !w, !torch.none, !y) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @gated_on_an_input_that_is_ordered_padded_and_rounded
// CHECK: %[[X:.*]] = torch.operator "anychip.round"
// CHECK: %[[SUMS:.*]] = torch.operator "anychip.linear"(%[[X]], {{.*}} -> !torch.vtensor<[5,4],f32>
// CHECK: "anychip.lora"(%[[SUMS]], %arg0, %arg4, %arg1, %arg2) {activation = "silu", gated = true{{.*}} -> !torch.vtensor<[5,2],f32>
!x = !torch.vtensor<[5,6],f32>
!z = !torch.vtensor<[5,8],f32>
!w = !torch.vtensor<[4,8],f32>
!y = !torch.vtensor<[5,2],f32>
!p = !torch.vtensor<[?,16],f32>
func.func @gated_on_an_input_that_is_ordered_padded_and_rounded(%x: !x, %r: !torch.vtensor<[5,2],si32>, %t: !torch.vtensor<[?,19],si32>, %p: !p, %q: !p) -> !y {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %2 = torch.constant.int 2
  %4 = torch.constant.int 4
  %codes = torch.operator "anychip.weight"() {key = "q:codes"} : () -> !torch.vtensor<[4,2],si32>
  %scales = torch.operator "anychip.weight"() {key = "q:scales"} : () -> !torch.vtensor<[4],f32>
  %order = torch.operator "anychip.weight"() {key = "q:order"} : () -> !torch.vtensor<[6],si32>
  %long = torch.aten.to.dtype %order, %4, %false, %false, %none : !torch.vtensor<[6],si32>, !torch.int, !torch.bool, !torch.bool, !torch.none -> !torch.vtensor<[6],si64>
  %ordered = torch.aten.index_select %x, %1, %long : !x, !torch.int, !torch.vtensor<[6],si64> -> !x
  %margins = torch.prim.ListConstruct %0, %2 : (!torch.int, !torch.int) -> !torch.list<int>
  %padded = torch.aten.constant_pad_nd %ordered, %margins, %0 : !x, !torch.list<int>, !torch.int -> !z
  %rounded = torch.operator "anychip.round"(%padded, %none) {element = "int8", over = "row"} : (!z, !torch.none) -> !z
  %w = torch.operator "anychip.dequantize"(%codes, %scales, %none, %none) {element = "int8", group = 0} : (!torch.vtensor<[4,2],si32>, !torch.vtensor<[4],f32>, !torch.none, !torch.none) -> !w
  %y = torch.operator "anychip.linear"(%rounded, %w, %none, %none) {activation = "silu", gated = true} : (!z, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @another_layer
// CHECK-NOT: anychip.lora
!x = !torch.vtensor<[5,6],f32>
!w = !torch.vtensor<[4,6],f32>
!y = !torch.vtensor<[5,4],f32>
func.func @another_layer(%x: !x) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "other"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}

// -----
// CHECK-LABEL: @beside_a_product_of_aligned_rows
// CHECK: "anychip.lora"{{.*}}beside = true
!x = !torch.vtensor<[5,32],f32>
!w = !torch.vtensor<[4,32],f32>
!y = !torch.vtensor<[5,4],f32>
!p = !torch.vtensor<[?,72],f32>
func.func @beside_a_product_of_aligned_rows(%x: !x, %r: !torch.vtensor<[5,2],si32>, %t: !torch.vtensor<[?,19],si32>, %p: !p, %q: !p) -> !y {
  %none = torch.constant.none
  %w = torch.operator "anychip.weight"() {key = "w"} : () -> !w
  %y = torch.operator "anychip.linear"(%x, %w, %none, %none) : (!x, !w, !torch.none, !torch.none) -> !y
  return %y : !y
}
